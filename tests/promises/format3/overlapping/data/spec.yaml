# How Maskwright reads this data. Any command takes this file in place of the folder, and guesses nothing.
format: 1

# The paths below start from this folder.
root: .
labels: layers

# {name} stands for the same text in each path of a pair, and * for any text.
pairs:
  - image: '{folder}/images/{name}.png'
    label: '{folder}/masks/{class}/{name}.png'
bands:
  count: 3
  dtype: uint8

# Whether a pixel can have several classes.
overlapping: true

# `value` is what predicted masks hold. `from` lists what the labels hold for a class, where that differs.
classes:
  - {name: background, value: 0}
  - {name: across, value: 1}
  - {name: down, value: 2}

# An image in no split is trained on. Without a val split, a fixed rule holds some of those out.
splits:
  train: [train/images/*.png]
  val: [val/images/*.png]
