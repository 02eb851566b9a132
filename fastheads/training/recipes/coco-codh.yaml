# CODH's 12 epochs. The default rate scales to the paper's 0.005 at a total batch of 4.
model: faster_rcnn_codh
backbone: resnet50.tv_in1k
train: coco/annotations/instances_train2017.json
val: coco/annotations/instances_val2017.json
images: coco/train2017
val_images: coco/val2017
epochs: 12
batch_size: 2
model_options: # the paper's, and not fitted to the data
  anchor_scale: 8
  max_detections: 100
