"""Following rows through a forward, to learn where they meet, whatever their values are."""
