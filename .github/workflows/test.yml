name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    name: ${{ matrix.torch }} torch
    runs-on: ubuntu-latest
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        include:
          - { torch: newest, python: "3.14", pins: "" }
          - { torch: oldest, python: "3.11", pins: "torch==2.11.0 torchvision==0.26.0" }
    env:
      PINS: ${{ matrix.pins }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: sudo apt-get update -qq && sudo apt-get install -y -qq graphviz fonts-dejavu-core
      - run: make test
