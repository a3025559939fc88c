"""Files, downloads, devices, seeding and threads, independent of any model."""
