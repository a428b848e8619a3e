from support.compiling import checks_for

TestAdaAndBlackwell = checks_for(89, 120)
