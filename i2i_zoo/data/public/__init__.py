"""Downloading the public data sets and preparing their directories."""
