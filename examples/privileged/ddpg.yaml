# distreplay train examples/privileged/ddpg.yaml
extends: config.yaml
agent: {name: "ddpg:DDPG"}
