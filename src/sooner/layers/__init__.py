"""What models are made of. Each layer declares its weights, its caches and how ranks share them to a builder."""
