apiVersion: v2
name: shutfast
description: The sandbox for code that AI agents write, with a pod for each sandbox
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0"
