"""Sharding samplers between ranks, and seeding."""
