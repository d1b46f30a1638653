"""What outlasts a process: archives, records, saved engines and the cache."""
