# Stands wherever a model path can. The model reads a light digit on a dark ground.
model: digits.tflite
labels: labels.txt
preprocess:
  size: 8x8
  mean: 0
  std: 255
