"""`jaxkern vocode`: files of audio or mel frames in, audio files out."""
