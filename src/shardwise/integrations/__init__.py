"""What is particular to other libraries: transformers, peft, diffusers and the Hugging Face hub."""
