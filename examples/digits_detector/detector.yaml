# Finds light digits on a dark ground that are about a third as tall as the picture.
model: detector.tflite
labels: [zero, one, two, three, four, five, six, seven, eight, nine, background]
preprocess: {fit: letterbox, fill: 0, resample: antialias, std: 255}
decode: {box_order: xyxy, background: 10, threshold: 0.9, overlap: 0.2}
