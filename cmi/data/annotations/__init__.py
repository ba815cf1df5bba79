"""Vector and run-length annotations: COCO, YOLO and LabelMe."""
