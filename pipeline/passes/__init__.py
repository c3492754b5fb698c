"""Defining, choosing and running passes."""
