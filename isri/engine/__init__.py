"""The forward pass: the only code that touches hooks or blocks."""
