"""Python objects as the flat tree that the core works on, and back."""
