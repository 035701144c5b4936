model: double.tflite
labels: [no, on, 010]
preprocess: {size: 1x1, color: BGR, mean: 10, std: 4}
