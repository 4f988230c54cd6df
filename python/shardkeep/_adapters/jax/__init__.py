"""The adapter for JAX arrays. Only a program that uses JAX imports arrays.py."""
