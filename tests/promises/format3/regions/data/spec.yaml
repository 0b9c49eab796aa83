# How Maskwright reads this data. Any command takes this file in place of the folder, and guesses nothing.
format: 1

# The paths below start from this folder.
root: .
labels: mask

# {name} stands for the same text in each path of a pair, and * for any text.
pairs:
  - image: images/{name}.png
    label: masks/{name}.png
bands:
  count: 1
  dtype: uint8

# Whether a pixel can have several classes.
overlapping: true

# `value` is what predicted masks hold. `from` lists what the labels hold for a class, where that differs.
classes:
  - {name: background, value: 0}
  - {name: kidney, value: 1, from: [1, 2, 3]}
  - {name: masses, value: 3, from: [2, 3]}
  - {name: tumor, value: 2}

# An image in no split is trained on. Without a val split, a fixed rule holds some of those out.
# splits:
#   val: [NAME, PATTERN]
