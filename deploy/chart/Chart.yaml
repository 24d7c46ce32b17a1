apiVersion: v2
name: selvage
description: A service built on Selvage. The defaults run the order service.
type: application
version: 0.1.0
appVersion: "0.1.0"
kubeVersion: ">=1.27.0-0"
