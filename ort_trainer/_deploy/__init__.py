"""Writes the trained model out: as a file for inference, a file that trains again, or a training bundle."""
