"""The primitives of scans."""
