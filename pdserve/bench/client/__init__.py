"""The load generator. It runs in processes of its own, so it imports little."""
