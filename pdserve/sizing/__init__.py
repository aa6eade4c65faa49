"""What a model weighs and caches, and whether that fits a card. It reads metadata only."""
