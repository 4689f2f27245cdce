"""What is particular to other libraries: transformers, peft and the Hugging Face hub."""
