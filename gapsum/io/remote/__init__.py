"""Talks to object stores, web servers and the Hugging Face hub: their addresses, their clients, and retries."""
