"""Hugging Face encoders, run over tokens packed end to end."""
