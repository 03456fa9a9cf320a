apiVersion: v2
name: tercet
description: A serving cluster for language and vision models, with separate encoder, prefill and decode pools
type: application
version: 0.1.0
appVersion: "0.1.0"
kubeVersion: ">=1.28.0-0"
