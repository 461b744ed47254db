"""What a plan is made of, and how it is turned into JSON and fingerprints."""
