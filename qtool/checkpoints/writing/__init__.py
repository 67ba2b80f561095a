"""Writing takes three steps: plan, write each shard, commit."""
