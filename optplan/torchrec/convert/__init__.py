"""Plans, jobs and topologies, to and from TorchRec's."""
