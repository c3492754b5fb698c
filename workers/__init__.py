"""Queues, workers and storage."""
