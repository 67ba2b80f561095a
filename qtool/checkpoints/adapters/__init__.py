"""PEFT adapters. The folder of one stands for its base model with the adapter merged in."""
