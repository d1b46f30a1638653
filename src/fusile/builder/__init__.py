"""Values with operators, and what decomposes into the IR. It knows no file format."""
