"""Augmentation of training crops: synthetic staining, artefacts, and variation between labs and scanners."""
