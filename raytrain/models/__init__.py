"""Encoders and decoders that run over tokens packed end to end, and how they load. It knows no task."""
