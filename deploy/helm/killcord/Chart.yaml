apiVersion: v2
name: killcord
description: The emergency stop for fleets of AI agents.
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0"
