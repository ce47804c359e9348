# `default`, plus a vision-language model on the crops of the boxes that are in doubt.
extends: default
terms:
  encoder: { word: 8, direction: 4 }
fallback:
  encoder: { misnomer: 30 }
doubt: 0.6
encoder:
  name: google/siglip-base-patch16-224
  revision: 7fd15f0689c79d79e38b1c2e2e2370a7bf2761ed
  crop_size: 160
  context: true
  reads_text: true
