"""What the codecs are made of, on the public ops."""
