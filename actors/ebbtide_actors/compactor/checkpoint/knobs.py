class K:
    name_life=75; file_life=30; piece_life=30; said=4.0; group=30; tail_heat=1.0
    name_w=1.0; name_p=0.7; rec_w=1.0; heat_w=1.0; heat_p=0.5; written_w=1.3; base=0.05; pool=3.0; ctx=0.2; nint=1.0; lines=8; line_w=1.0
    s_person=0.7; s_instr=0.25; s_replies=0.06; s_calls=0.08; s_calls2=0.1; s_names=0.1; s_chatter=0.02; s_last=0.3
