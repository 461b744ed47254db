"""From a rank's batch to the ids that each shard looks up."""
