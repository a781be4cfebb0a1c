apiVersion: v2
name: game
description: An OpenAI-compatible inference server that keeps a model's answers true to the documents in its prompt
type: application
version: 0.1.0
appVersion: 0.1.0
