"""Protobuf's wire format."""
