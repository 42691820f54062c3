"""The openings that a model continues. A language model wrote them for qatkit, and they come from no data set.

None ends in white space, which a tokenizer would have joined to the next word.
"""

PROSE = (
    "The history of the city begins", "In the spring of 1848,", "She was born in", "The river rises in",
    "Researchers have found that", "Officials said on Tuesday that", "When I was twelve years old,",
    "Once upon a time, there was", "The old man looked at", '"Where have you been?" asked', "Photosynthesis is",
    "The main symptoms of", "To make the sauce,", "The film tells the story of", "The album was released in",
    "In the second half of the match,", "The court held that", "Inflation occurs when", "The immune system",
    "During the Second World War,", "The species is found in", "Last weekend we decided to", "Dear Ms. Alvarez,",
    "Abstract\n\nWe study", "Chapter 1\n\nIt was", "Philosophers have long argued", "The Roman Empire",
    "A black hole is", "Shares of the company", "The church was built in", "If you are planning a trip to",
    "Many people believe that", "The novel was first published", "Climate change affects", "An electric motor",
    "The election of 1932", "Children learn to read", "The island has a population of", "Before you install the",
    "I bought this camera", "The storm formed on", "Buddhism teaches that", "The purpose of this agreement is",
    "Jazz developed in", "The battle began at dawn, when", "A computer network", "Tomatoes grow best",
    "He served as", "The game takes place in", "According to the latest census,", "Volcanoes form where",
    "The painting shows", "One of the hardest parts of running a small business", "The railway line opened in",
    "Sleep is important because", "In ancient Egypt,", "The ship was launched", "Nobody in the village knew",
    "The English language", "Our results suggest that", "The university was founded", "Honestly, I don't think",
    "The chemical element", "In this episode,", "The committee recommended", "Whales and dolphins",
    "Trade between China and", "The season ended with", "Here are five ways to", "The rain had stopped by the time",
    "DNA replication", "The new law requires", "Archaeologists working in", "The difference between",
    "After the death of the king,", "Machine learning is", "The national park covers", "Patients who received",
    "The poem opens with", "Thanks to everyone who",
)  # fmt: skip

CODE = (
    "import os\nimport sys\n\n\ndef", "import numpy as np\n\n\nclass", 'def parse_config(path):\n    """',
    "import pytest\n\n\ndef test_", "from dataclasses import dataclass\n\n\n@dataclass\nclass",
    "#include <stdio.h>\n#include <stdlib.h>", "#include <vector>\n\ntemplate <typename T>\nclass",
    "import java.util.*;\n\npublic class", "using System;\n\nnamespace", 'package main\n\nimport (\n\t"fmt"',
    "use std::collections::HashMap;\n\npub struct", "const express = require('express');",
    "import React, { useState } from 'react';", "export interface", "#!/bin/bash\n# Back up",
    "CREATE TABLE orders (", "<!DOCTYPE html>\n<html", '{\n  "name":', "<?php\n\nclass", "services:\n  web:",
    "def merge_sort(items):", "import torch\nfrom torch import nn\n\n\nclass", "static int", "## Installation",
)  # fmt: skip

MATHEMATICS = (
    "Theorem. Let $f$ be a continuous function", "Problem: A train travels 120 km in", "Solve for x: 3x +",
    "Proof. Suppose that $n$ is", "The probability of drawing", "To find the derivative of",
    "The eigenvalues of the matrix", "| Year | Revenue | Growth |", "A right triangle has sides of",
    "\\begin{equation}",
)  # fmt: skip

LANGUAGES = (
    "Die Geschichte der Stadt beginnt", "Am nächsten Morgen ging sie", "La ville est située sur",
    "Il était une fois un", "El gobierno anunció que", "La historia de la música", "A cidade foi fundada em",
    "Il romanzo racconta la storia di", "Het onderzoek laat zien dat", "W ubiegłym roku w Polsce",
    "Город расположен на", "Учёные обнаружили, что", "人工智能的发展", "这座城市的历史可以追溯到",
    "日本の伝統的な文化は",
    "오늘 정부는 새로운", "تقع المدينة في", "भारत का इतिहास", "Türkiye'nin en büyük", "Việt Nam là một quốc gia",
    "Pemerintah Indonesia akan", "Sverige är ett land",
)  # fmt: skip

QUESTIONS = (
    "Why is the sky blue?", "How do vaccines work?", "Write a short poem about the sea.",
    "Write a Python function that checks if a number is prime.", "What caused the First World War?",
    "Give me a recipe for a quick dinner.", "Plan a weekend in Lisbon for me.", "What is 17 times 24? Show your steps.",
    "Write an email that asks my manager for a day off.", "Explain compound interest in simple terms.",
    "I can't sleep lately. Any advice?", "Tell me a story about a robot.", "What are the pros and cons of remote work?",
    "How do I join two tables in SQL?", "Summarize the plot of Hamlet.", "Translate into French: The train is late.",
    "Hi! What can you help me with?", "How should I prepare for a job interview?", "Compare cats and dogs as pets.",
    "Why does my JavaScript function return undefined?", "Suggest five names for a coffee shop.",
    "Pens cost $3 each. How many can I buy with $50?", "Who was Marie Curie?", "Is it ever right to lie?",
    "How do I start running?", "Rewrite this politely: Send me the file now.", "What is a neural network?",
    "Describe a book as a JSON object.", "Pretend you are a pirate and describe your day.", "How do tides work?",
    "My laptop won't turn on. What should I try?", "Recommend three good novels.", "Explain recursion with an example.",
    "How does a bill become a law?", "¿Qué es la fotosíntesis?", "Wie funktioniert ein Elektromotor?",
    "Quels sont les bienfaits du sport ?", "请介绍一下长城。", "Can you give me an example?",
    "Please say more about that.",
)  # fmt: skip
