model: colours.tflite
labels: colours.txt
task: classify
preprocess: {fit: crop, fill: 0, std: 255}
decode: {kind: scores, threshold: 0.1, top: 2}
