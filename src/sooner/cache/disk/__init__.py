"""The KV store: pages and snapshots on disk, where they outlive the engine."""
