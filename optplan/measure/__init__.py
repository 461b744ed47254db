"""Times plans on real ranks."""
