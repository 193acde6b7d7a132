apiVersion: v2
name: freshrank
description: The pods in which freshrank's stages run, with TensorFlow Serving, the watchdog and their roles.
type: application
version: 0.2.0
appVersion: "0.2.0"
kubeVersion: ">=1.31.0-0"
