"""Write an analysed schema in the subset that each engine gets right."""
