# How Maskwright reads this data. Any command takes this file in place of the folder, and guesses nothing.
format: 1

# The paths below start from this folder.
root: .
labels: mask

# {name} stands for the same text in each path of a pair, and * for any text.
pairs:
  - image: '{folder}/images/{name}.png'
    label: '{folder}/masks/{name}.png'
bands:
  count: 3
  dtype: uint8

# `value` is what predicted masks hold. `from` lists what the labels hold for a class, where that differs.
classes:
  - {name: ground, value: 0}
  - {name: pond, value: 3}
  - {name: hedge, value: 7}

# An image in no split is trained on. Without a val split, a fixed rule holds some of those out.
splits:
  train: [train/images/*.png]
  test: [test/images/*.png]
