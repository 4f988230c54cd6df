"""The adapter for torch tensors. Only a program that uses torch imports it."""
