"""Rank processes and other helpers for the tests."""
