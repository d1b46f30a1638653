"""Reading a format, and mapping its operators onto the builder."""
